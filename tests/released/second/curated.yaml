# ReTime's edit list. Ranges are in recorded frames, and leave out their end. To an episode, add
#   cut: [[0, 90, a reason]]    speed: [[40, 120, 2]]    task: new text    drop: a reason
# or change what is there. `retime curate` keeps your changes, but not your comments.
format_version: 1
settings: {pace: recorded, strength: 1.0}
robot:
  fps: 10.0
  action_keys: [action]
  state_keys: [observation.state]
  action:
  - {name: action.0, column: action, index: 0, scale: 0.2083289077199879, noise: 0.075851357965183}
  - {name: action.1, column: action, index: 1, scale: 0.2083289077199879, noise: 0.05430899096685732}
  - {name: action.2, column: action, index: 2, scale: 0.2083289077199879, noise: 0.06788500300107433}
  - {name: action.3, column: action, index: 3, unused: true, scale: 0.2083289077199879, noise: 0.07099776237092985}
  - {name: action.4, column: action, index: 4, scale: 0.2083289077199879, noise: 0.07501721449511263}
  - {name: action.5, column: action, index: 5, scale: 0.2083289077199879, noise: 0.0848794997973414}
  - {name: action.6, column: action, index: 6, part: gripper, group: 6, switch: true}
  state:
  - {name: observation.state.0, column: observation.state, index: 0, scale: 0.2168785030953586, noise: 0.08750476115330143}
  - {name: observation.state.1, column: observation.state, index: 1, scale: 0.2168785030953586, noise: 0.053547017159426155}
  - {name: observation.state.2, column: observation.state, index: 2, scale: 0.2168785030953586, noise: 0.0652207516104369}
  - {name: observation.state.3, column: observation.state, index: 3, unused: true, scale: 0.2168785030953586, noise: 0.08043123209170691}
  - {name: observation.state.4, column: observation.state, index: 4, scale: 0.2168785030953586, noise: 0.07780017910848203}
  - {name: observation.state.5, column: observation.state, index: 5, scale: 0.2168785030953586, noise: 0.08627275721377783}
  - {name: observation.state.6, column: observation.state, index: 6, part: gripper, group: 13, switch: true}
  lag_s: 0.0
  speed: 1.3854162470221778
  median_steps: [0.8594450272108842, 0.1863951509942463]
  sizes: [0.09208046288095978, 0.09123960806246574]
episodes:
  0:
    task: lift the cube
    cut:
    - [0, 4, setting up]
    frames: 20
    fingerprint: 784c9ac1ca6f61ca
    seal: '9e315480'
  1:
    speed:
    - [10, 24, 2.0]
    frames: 31
    fingerprint: ede90f85523d5549
    seal: 6bf54e92
  2:
    cut:
    - [10, 15]
    - [24, 25, tail, tool]
    frames: 25
    fingerprint: 2b0ec62bd6274b20
    seal: fe00b7cf
  3:
    frames: 18
    fingerprint: 842b7158066ad76f
    seal: '41275554'
  4: {drop: grasped twice, frames: 22, fingerprint: f7c2cc666a636194, seal: c81f90e9}
  5: {frames: 27, fingerprint: a108616559f41a19, seal: 7f998c46}
