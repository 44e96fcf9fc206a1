site_name: campaign
site_dir: build/site
use_directory_urls: false
theme: {name: readthedocs, highlightjs: false, navigation_depth: 2}
hooks: [manual/site.py]
validation:
  nav: {omitted_files: warn}
  links: {anchors: warn, unrecognized_links: warn, absolute_links: warn}
not_in_nav: |
  examples/*
  license.md

nav:
  - index.md
  - Start:
      - install.md
      - tutorial.md
      - examples.md
      - troubleshooting.md
      - glossary.md
  - Guides:
      - aurora.md
      - moving.md
      - planning.md
      - ezpz.md
  - Your trainer:
      - adapters.md
      - trainers/hf.md
      - trainers/lightning.md
      - trainers/torchtitan.md
      - trainers/deepspeed.md
      - trainers/accelerate.md
      - trainers/own-loops.md
      - trainers/megatron.md
      - own-trainer.md
      - checkpointer.md
  - Recipes and sweeps:
      - recipes.md
      - data.md
      - sweeps.md
      - parsl.md
  - Running:
      - operating.md
      - attention.md
      - checkpoints.md
      - metrics.md
      - report.md
      - costs.md
      - forecast.md
      - teams.md
  - Sites:
      - sites.md
      - schedulers.md
      - environment.md
      - doctor.md
      - globus.md
  - Recovery:
      - recovery.md
      - hangs.md
      - diagnosis.md
      - guard.md
      - rollback.md
      - on-failure.md
      - mirror.md
      - warm-restart.md
  - Reference:
      - campaign-file.md
      - reference/keys.md
      - commands.md
      - reference/flags.md
      - reference/python.md
      - reference/events.md
      - reference/protocol.md
      - formats.md
  - Evidence:
      - limits.md
      - speed.md
  - Extending:
      - extending.md
      - frameworks.md
      - architecture.md
      - contributing.md
