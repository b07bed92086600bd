datasets:
- path: /tmp/retime-release/data/arm
  name: null
  align: auto
  action_keys: null
  cameras:
  - observation.images.top
  fps: null
  split: train
  episodes: null
  exclude_episodes: null
  state_keys: null
  edits: /tmp/retime-release/fourth/curated.yaml
  action_type: position
  gripper_dims:
  - '6'
  tasks: null
  weight: 1.0
  embodiment: new_embodiment
  rename: {}
  delta_timestamps: {}
  normalize: {}
  relative: null
seed: 42
output_dir: /tmp/retime-release/fourth/run
validation_fraction: 0.3
validation_seed: 42
validation_unit: recording
delta_timestamps:
  action:
  - 0.0
  - 0.1
  - 0.2
  observation.images.top:
  - -0.1
  - 0.0
window_align: index
tolerance_s: 0.04
pad: true
drop_n_last_frames: 0
exclude_keys: null
image_size:
- 16
- 16
image_dtype: float32
relative:
  action[0:2]: observation.state[0:2]
relative_rotations: null
normalize:
  action: quantile
clip: null
pool_anyway: false
pad_to:
  action: 9
sample_format: lerobot
per_device_batch_size: 4
gradient_accumulation_steps: 1
expected_world_size: 1
max_steps: null
num_workers: 0
prefetch_factor: 4
balance_dataset_weights: true
balance_trajectory_weights: true
balance_tasks: true
replacement: false
traceable_sampling: true
valid_anchor_manifest_path: /tmp/retime-release/fourth/run/valid_anchor_manifest.json
valid_anchor_manifest_migration_path: null
temporal_proposal_path: /tmp/retime-release/fourth/frameskip
temporal_proposal_column: null
remap: uniform
warmup_steps: 1
pruned_per_full: 2
loss_weight_path: /tmp/retime-release/fourth/idle
loss_weight_column: null
pack_path: null
