# nbs/_quarto.yml links here, because Quarto looks for this file beside the notebooks.
project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    toc: true
    code-overflow: wrap
    css: styles.css
    grid: {body-width: 900px, margin-width: 200px}  # 100 columns of code

website:
  title: ReTime
  description: Clean, re-time and sample robot demonstrations
  sidebar:
    style: floating
    search: true
    collapse-level: 1
    contents:
      - index.ipynb
      - guides/tutorial.ipynb
      - section: Guides
        contents:
          - guides/datasets.ipynb
          - guides/curating.ipynb
          - guides/converting.ipynb
          - guides/checking.ipynb
          - guides/statistics.ipynb
          - guides/scoring.ipynb
          - guides/choosing.ipynb
          - guides/training.ipynb
          - guides/trainers.ipynb
          - guides/clusters.ipynb
          - guides/droid.ipynb
          - guides/experiment.ipynb
          - guides/extending.ipynb
      - section: Reference
        contents:
          - guides/commands.ipynb
          - guides/python.ipynb
          - guides/config.ipynb
          - guides/stored_files.ipynb
          - guides/limits.ipynb
      - section: Benchmarks
        href: benchmarks/index.ipynb
        contents:
          - section: Speed and memory
            contents:
              - benchmarks/timing.ipynb
              - benchmarks/loader.ipynb
              - benchmarks/endurance.ipynb
              - benchmarks/curating.ipynb
              - benchmarks/scoring.ipynb
              - benchmarks/plain.ipynb
              - benchmarks/gpu.ipynb
              - benchmarks/sources.ipynb
              - benchmarks/copying.ipynb
              - benchmarks/conversion.ipynb
              - benchmarks/porting.ipynb
              - benchmarks/statistics.ipynb
              - benchmarks/draws.ipynb
              - benchmarks/scale.ipynb
          - section: Closed loop
            contents:
              - benchmarks/evidence.ipynb
              - benchmarks/worlds.ipynb
              - benchmarks/scripted.ipynb
              - benchmarks/policy.ipynb
              - benchmarks/trials.ipynb
              - benchmarks/outcomes.ipynb
      - section: Components
        contents:
          - {section: Data, contents: data/*.ipynb}
          - {section: Formats, contents: formats/*.ipynb}
          - {section: Conversion, contents: conversion/*.ipynb}
          - {section: Checks, contents: checks/*.ipynb}
          - {section: Statistics, contents: stats/*.ipynb}
          - {section: Motion, contents: motion/*.ipynb}
          - {section: Edits, contents: edits/*.ipynb}
          - {section: Curation, contents: curation/*.ipynb}
          - {section: Methods, contents: methods/*.ipynb}
          - {section: Scoring, contents: scoring/*.ipynb}
          - {section: Sampling, contents: sampling/*.ipynb}
          - {section: Loading, contents: loading/*.ipynb}
          - {section: Trainers, contents: trainers/*.ipynb}
          - {section: Review, contents: review/*.ipynb}
          - {section: Shards, contents: shards/*.ipynb}
          - {section: Jobs, contents: jobs/*.ipynb}
          - {section: Demo, contents: demo/*.ipynb}
          - {section: Command line, contents: cli/*.ipynb}
