episodes:
  0: {cut: [[0, 4]], task: wave}
  1: {speed: [[0, 10, 2]]}
  2: {cut: [[8, 20]]}
  4: {drop: true}
