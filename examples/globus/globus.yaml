# Copy to ~/.config/campaign/globus.yaml and put in your own ids and paths.
# A laptop needs `endpoints`. A site needs `collections`, with a `root` for those that it mounts.
endpoints:
  aurora:                                  # your own endpoint, on a login node
    id: 00000000-0000-0000-0000-00000000000a
    campaign: ~/venvs/campaign/bin/campaign
    workdir: /lus/flare/projects/MyProject/campaigns
  polaris:                                 # ALCF's multi-user endpoint
    id: 9a947ba5-f537-4681-acf3-cc66485aadec
    campaign: ~/venvs/campaign/bin/campaign
    workdir: /lus/eagle/projects/MyProject/campaigns
    user_endpoint_config:
      queue: debug
      account: MyProject
      scheduler_options: "#PBS -l filesystems=home:eagle"
      # This replaces ALCF's default, so it repeats that first. Compute nodes reach Globus and the hub only by proxy.
      worker_init: >-
        export TMPDIR=/tmp; export PATH=$PATH:/opt/globus-compute-agent/venv-py313/bin/;
        export http_proxy=http://proxy.alcf.anl.gov:3128 https_proxy=http://proxy.alcf.anl.gov:3128;
        export no_proxy=localhost,127.0.0.1,.alcf.anl.gov

collections:
  flare: 00000000-0000-0000-0000-00000000000f
  eagle:
    id: 00000000-0000-0000-0000-00000000000e
    root: /lus/eagle/projects              # what the collection shows as /
