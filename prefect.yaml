# For teams with their own Prefect server and work pools: `stillhouse manual scheduling`.
# Deploy from the workspace with `prefect deploy --all`. The workers need the same directory.
name: stillhouse
pull: []

definitions:
  work_pool: &work_pool
    name: stillhouse
    job_variables:
      working_dir: "{{ $PWD }}"

deployments:
  - name: nightly
    entrypoint: stillhouse.flows.pipeline.pipeline
    work_pool: *work_pool
    schedules:
      - cron: 0 2 * * *

  - name: on-demand
    entrypoint: stillhouse.flows.pipeline.data
    work_pool: *work_pool

  - name: on-demand
    entrypoint: stillhouse.flows.pipeline.soft_labels
    work_pool: *work_pool
