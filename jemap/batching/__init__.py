"""From one speaker to many: the only part of jemap that moves arrays to a device, pads them or shards them.

A job is cut into *chunks* of one shape, and each chunk is one call of one compiled program. Inside the program,
`vmap` takes the chunk a *piece* at a time, so that its working arrays fit a core's cache or a card's memory.
"""
