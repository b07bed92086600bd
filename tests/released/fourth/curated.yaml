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
measures: eNqtl91O40gQhd/F1xGqrr+u5lVGo1UgholgEuQEZncR776nAwtte4nMai4Qsd1x11d16lTnuRse7/vu8rkb9lf7Y/2wvj5u97s/7vq/Dt3lt7fL7vuqOxzXx/79/v7q0A9P6/rw4vSkLnlbfPntubsd9o+7DZa+fm/Trbrd+ie2elt0Qbhzvb9//Ll7v4c7292m/7O7pFV3s7+/3//qh9PFcVg/9ff4eJFS5uRFxFK4RrJVN/Tr6x+nZ5rcuagmCtacvQY9bDd9fUjsuCmlBEepCwIR7beH/vWtHCouak6ZlAVv3T/e/tj1h8PpyzmnIsFZQrPmeFktIEznCFNLmEaEXtxJtRAHJUvaEHIqSTwzS1iEiIwJ1TPiF1E2R564ISRKLBIk7hmwFM5TRi3FsMIiB/KqZoso+Rwlt5TcUlYSRhAlFc5UCreUjliza8220ikDDaWkqACpWE5CKmNIK+RKVHKYG5QyhXSFcpgjYw9LeRmjnGOUllFaRkIJSyHTEsQZf61WKYp6SYCwIhw2rmSOAhVIoCIeVpXcQE7fm2ZqRVq9ajaKIF+LGPUco7aMOlKrYY8SauEITGs5PhjDc0EfUtWTSFVcy1gcMhY2IKIUlMeFRG9DIs7ZUW4zm3ckqmhMBu2g2HkRpJ2DtBbSxpDQY1ZOaB8E663pMFGVEyPKlNRtYjqFGQVGy0FwEKZNIB3cBVJF3wXTzHYAmAu2tkA9NZ185w7hVsJf2yMiWP0X9O2wfXioFJ/lwc/lwds8+DtquqAPNFy8/DsTJn7/1A/bm2276WxWjM1/PkraOdBUYW7vjfUHdBQp1BUpS3li/Uihoh3cYRkxsoyAds1h6shv/e68BCnDcgidVBwNNdbZEti0EHb5FGAtmH0slutMymN/hN4gRgSNlgSbjhVHuaqwNiamxJwWTZzwwGs+VeTrsLwQdvEwgIEZas4mTPCJycQTdUm1eBh7EwOpZcMsE6NqofM5gOMAMozMovL0P0hlIenykcAY21S4GM4gKU/GHsMenGCYgiNAkHxxIiDBRkFeaolz/jquLsT9TdNBoGukgHOiEpJb30wCE4ChJvwLKR4z2BCFijBZrWDK6tdhbSHsb5sSJcNe0LdoAahg0rOoqsO+XBPOp4lnvDgI47gnXI+G9Dntx1RYkgJfmILPB0QLkeq0uHlARIlOyx56bI9VCFvDcSo3qNarbW//7usvjMqFfCKV1c7VUOjV6Z7BoTBRM1SDnv/+ctqz390eX0PA9XF9V1/hFWC32daoayp6bHNjcL3rnq9snbuXfwDk/a9o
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
