
episodes:
  0: {cut: [[0, 4, setting up]], task: lift the cube}
  1: {speed: [[10, 24, 2]]}
  2: {cut: [[10, 15]]}
  4: {drop: grasped twice}
