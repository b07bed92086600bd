# ReTime's edit list. Ranges are in recorded frames, and leave out their end. To an episode, add
#   cut: [[0, 90, a reason]]    speed: [[40, 120, 2]]    task: new text    drop: a reason
# or change what is there. `retime curate` keeps your changes and your comments.
# For cameras:   exchange: [top, wrist]    shift: {top: 15}    (15: the frames that top is late)
# Monday's takes
format_version: 2
robot:
  action_keys: [action]
  state_keys: [observation.state]
episodes:
  0:
    task: lift the cube
    cut:
    - [0, 4, setting up]
    frames: 20
    fingerprint: 784c9ac1ca6f61ca
    action_hash: fa5d0e93d12155f0
  1:
    speed:
    - [10, 24, 2.0]
    frames: 31
    fingerprint: ede90f85523d5549
    action_hash: 8a1de89dabec7243
  2:
    cut:
    - [10, 15]
    frames: 25
    fingerprint: 2b0ec62bd6274b20
    action_hash: a2257d5257ca7d50
  4: {drop: grasped twice, frames: 22, fingerprint: f7c2cc666a636194, action_hash: 3c84ea5f86c11973}
  5:  # it lags
    shift: {top: 2}
    frames: 27
    fingerprint: a108616559f41a19
    action_hash: 1c0b11e9fb315d21
  3: {frames: 18, fingerprint: 842b7158066ad76f, action_hash: 67ce9e42f54f0ea7}
