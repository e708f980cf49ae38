"""Runs the product's masters, shards and trainer sessions in one thread, on simulated time.

Only the clock, threads, network and store are stand-ins. One seed decides every delay and fault.
"""
