"""What travels between a trainer and a shard: headers, frames, payloads and shared memory."""
