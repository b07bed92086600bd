datasets:
- path: data/arm
num_workers: 0
per_device_batch_size: 4
