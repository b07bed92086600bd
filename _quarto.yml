# nbs/_quarto.yml links here, because Quarto looks for this file beside the notebooks.
project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    toc: true
    code-overflow: wrap

website:
  title: ReTime
  description: Score, prune and sample the frames of robot demonstrations
  sidebar:
    style: floating
    search: true
    collapse-level: 1
    contents:
      - index.ipynb
      - {section: Guides, contents: guides/*}
      - {section: Benchmarks, contents: benchmarks/*.ipynb}
      - {section: Data, contents: data/*}
      - {section: Formats, contents: formats/*}
      - {section: Conversion, contents: conversion/*}
      - {section: Statistics, contents: stats/*}
      - {section: Checks, contents: checks/*}
      - {section: Signals, contents: signals/*}
      - {section: Scoring, contents: scoring/*}
      - {section: Pruning, contents: pruning/*}
      - {section: Shards, contents: shards/*}
      - {section: Jobs, contents: jobs/*}
      - {section: Sampling, contents: sampling/*}
      - {section: Loading, contents: loading/*}
      - {section: Reports, contents: reports/*}
      - {section: Demo, contents: demo/*}
      - {section: Command line, contents: cli/*}
