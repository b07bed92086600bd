# nbs/_quarto.yml links here, because Quarto looks for this file beside the notebooks.
project:
  type: website
  output-dir: _docs

format:
  html:
    theme: [cosmo, site/theme.scss]
    toc: true
    code-overflow: wrap
    css: styles.css
    include-after-body: site/tables.html
    html-math-method: mathml  # which needs no script from the internet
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
      - section: Recipes
        contents:
          - guides/so101.ipynb
          - guides/aloha.ipynb
          - guides/bags.ipynb
          - guides/cotraining.ipynb
          - guides/droid.ipynb
          - guides/frameskip.ipynb
      - section: Guides
        contents:
          - guides/curating.ipynb
          - guides/choosing.ipynb
          - guides/episodes.ipynb
          - guides/converting.ipynb
          - guides/sharing.ipynb
          - guides/training.ipynb
      - section: For research
        contents:
          - guides/scoring.ipynb
          - guides/extending.ipynb
      - section: Reference
        contents:
          - guides/commands.ipynb
          - guides/config.ipynb
          - guides/python.ipynb
          - guides/datasets.ipynb
          - guides/checking.ipynb
          - guides/statistics.ipynb
          - guides/trainers.ipynb
          - guides/clusters.ipynb
          - guides/stored_files.ipynb
          - guides/limits.ipynb
      - section: Benchmarks
        href: benchmarks/index.ipynb
        contents:
          - section: Speed and memory
            contents:
              - benchmarks/timing.ipynb
              - benchmarks/loader.ipynb
              - benchmarks/launchers.ipynb
              - benchmarks/endurance.ipynb
              - benchmarks/curating.ipynb
              - benchmarks/flags.ipynb
              - benchmarks/spoiling.ipynb
              - benchmarks/scoring.ipynb
              - benchmarks/plain.ipynb
              - benchmarks/gpu.ipynb
              - benchmarks/sources.ipynb
              - benchmarks/copying.ipynb
              - benchmarks/updating.ipynb
              - benchmarks/conversion.ipynb
              - benchmarks/porting.ipynb
              - benchmarks/statistics.ipynb
              - benchmarks/draws.ipynb
              - benchmarks/scale.ipynb
              - benchmarks/survey.ipynb
              - benchmarks/bags.ipynb
          - section: Closed loop
            contents:
              - benchmarks/evidence.ipynb
              - benchmarks/worlds.ipynb
              - benchmarks/keyboard.ipynb
              - benchmarks/scripted.ipynb
              - benchmarks/policy.ipynb
              - benchmarks/trials.ipynb
              - benchmarks/replay.ipynb
              - benchmarks/outcomes.ipynb
      - section: Components
        href: site/overview.ipynb
        contents:
          - site/contributing.ipynb
          - {section: Files, contents: files/*.ipynb}
          - {section: Datasets, contents: dataset/*.ipynb}
          - {section: Migrations, contents: migrations/*.ipynb}
          - {section: Formats, contents: formats/*.ipynb}
          - {section: Conversion, contents: conversion/*.ipynb}
          - {section: Statistics, contents: stats/*.ipynb}
          - {section: The robot, contents: robot/*.ipynb}
          - {section: Edits, contents: edits/*.ipynb}
          - {section: Quality, contents: quality/*.ipynb}
          - {section: Curation, contents: curation/*.ipynb}
          - {section: Vision, contents: vision/*.ipynb}
          - {section: Methods, contents: methods/*.ipynb}
          - {section: Scoring, contents: scoring/*.ipynb}
          - {section: Sampling, contents: sampling/*.ipynb}
          - {section: Loading, contents: loading/*.ipynb}
          - {section: Trainers, contents: trainers/*.ipynb}
          - {section: Survey, contents: survey/*.ipynb}
          - {section: Review, contents: review/*.ipynb}
          - {section: Publishing, contents: publishing/*.ipynb}
          - {section: Shards, contents: shards/*.ipynb}
          - {section: Jobs, contents: jobs/*.ipynb}
          - {section: Demo, contents: demo/*.ipynb}
          - {section: Command line, contents: cli/*.ipynb}
          - {section: This site, contents: [site/pages.ipynb, site/finishing.ipynb]}
