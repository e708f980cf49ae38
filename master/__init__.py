"""The master: it deals out tasks, takes checkpoints, and recovers the job. `training` is its state,
`service` answers trainers from that, and `supervisor` carries out what `decisions` says."""
