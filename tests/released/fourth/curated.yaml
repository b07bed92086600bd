# ReTime's edit list. Ranges are in recorded frames, and leave out their end. To an episode, add
#   cut: [[0, 90, a reason]]    speed: [[40, 120, 2]]    task: new text    drop: a reason
# or change what is there. `retime curate` keeps your changes and your comments.
# For cameras:   exchange: [top, wrist]    shift: {top: 15}    (15: the frames that top is late)
# Monday's takes
format_version: 2
settings:
  pace: recorded
  strength: 1.0
  vision: false
  action_type: position
  gripper_dims:
  - '6'
robot:
  action_keys: [action]
  state_keys: [observation.state]
  action[0:6]: position (stated)
  action[6]: gripper switch (stated)
  observation.state[0:6]: position (verified)
  observation.state[6]: gripper position (verified)
notes:
- The first rows are stale or filled in, and go with the lead-in, in the episodes 3 (0:1).
- No pictures were judged by DINOv2, so a failed take may go unseen. That was asked for, with --no-vision.
measures: eNqtl91O40gQhd/F1xGqrr+u5lVGo1VIDBORSVASmN1FvPueDiy07SUyq7lAxHbHXV/VqVOd5+7wuO276+fusL/Zn+qH5eq02e/+uO//OnbX394uu++L7nhanvr3+/ubY394WtaHV+cndcnb4utvz93dYf+4W2Pp6/fW3aLbLX9iq7dFV4Q7q/328efu/R7ubHbr/s/umhbd7X673f/qD+eL02H51G/x8SqlzMmLiKVwjWSL7tAvVz/OzzS5c1FNFKw5ew36sFn39SGx46aUEhylLghEtN8c+9e3cqi4qDllUha8df9492PXH4/nL+ecigRnCc2a42UxgzBdIkwtYRoQenEn1UIclCxpQ8ipJPHMLGERIjIkVM+IX0TZHHnihpAosUiQuGfAUjiPGbUUwwqLHMirms2i5EuU3FJyS1lJGEGUVDhTKdxSOmLNrjXbSucMNJSSogKkYjkJqQwhrZArUclhblDKGNIVymGOjD0s5XmMcolRWkZpGQklLIVMSxBn/LVapSjqJQHCinDYsJI5ClQggYp4WFVyAzl+b5qoFWn1qtkognzNYtRLjNoy6kCthj1KqIUjMK3l+GAMzwV9SFVPIlVxLWNxyFjYgIhSUB4WEr0NiThnR7nNbNqRqKIxGbSDYudZkHYJ0lpIG0JCj1k5oX0QrLemw0RVTowoU1K3kekUZhQYLQfBQZg2gnRwF0gVfRdME9sBYC7Y2gL11HT2nXuEWwl/bU6IYPFf0HeHzcNDpfgsD34pD97mwd9R0xV9oOHi5d+ZMPL7p/6wud20m05mxdD8p6OknQNNFab23lh/QEeRQl2RspRH1o8UKtrBHZYRA8sIaNccpo781u9OS5AyLIfQScXRUEOdzYFNM2HnTwHWgtnHYrnOpDz0R+gNYkTQaEmw6VBxlKsKa2NiSkxp0cQJD7zmU0W+DsszYWcPAxiYoeZswgSfGE08UZdUi4exNzKQWjbMMjGqFjqdAzgOIMPILCpP/4NUZpLOHwmMsU2Fi+EMkvJo7DHswQmGKTgCBMkXJwISbBTkpZY456/j6kzc3zQdBLpGCjgnKiG59c0kMAEYasK/kOIxgQ1RqAiT1QqmrH4d1mbC/rYpUTLsBX2LFoAKRj2LqjrsyzXhfJp4wouDMI57wvVoSJ/TfkyFOSnwmSn4fEC0EKlOi9sHRJTovOyhx/ZYhbA1HKdyg2q92vbm777+wqhcyCdSWe1cDYVenO8ZHAoTNUM16PnvL+c9+93d6TUEXJ+W9/UVXgF2602NuqYi+sziZRmr1c1SYtW9/APlOa+X
episodes:
  0:
    task: lift the cube
    cut:
    - [0, 4, setting up]
    frames: 20
    fingerprint: 784c9ac1ca6f61ca
    action_hash: fa5d0e93d12155f0
    pictures: GBgYGBgYGBgYGBgY4LAYGHwYGBgYGBgY
    seal: '9e315480'
  1:
    speed:
    - [10, 24, 2.0]
    frames: 31
    fingerprint: ede90f85523d5549
    action_hash: 8a1de89dabec7243
    pictures: GEhI4HzgfHxISBgYGLCwGBgYfBgYGEgY
    seal: 6bf54e92
  2:
    cut:
    - [10, 15]
    frames: 25
    fingerprint: 2b0ec62bd6274b20
    action_hash: a2257d5257ca7d50
    pictures: SBhISOB84HxISEgYGEhI4Hzg4HxISEgY
    seal: 2d1dc1ce
  3:
    cut:
    - [0, 1, lead-in, tool]
    frames: 18
    fingerprint: 842b7158066ad76f
    action_hash: 67ce9e42f54f0ea7
    pictures: SEgY4ODgGOBISBhIsBhI4Hx8fOBISBhI
    seal: 79669da9
  4: {drop: grasped twice, frames: 22, fingerprint: f7c2cc666a636194, action_hash: 3c84ea5f86c11973, pictures: GEgYSHzgfOBISEhI4EiwSODgfOBISEhI, seal: c81f90e9}
  5:  # it lags
    shift: {top: 2}
    frames: 27
    fingerprint: a108616559f41a19
    action_hash: 1c0b11e9fb315d21
    pictures: GBgY4Hx8GHzgSBgYGOAYSHzgGHzgSBgY
    seal: 7f998c46
