# The only definition of the pipeline: `dvc repro` and the Prefect flows both run this graph.
# A stage's deps are its input data, followed by all code that can change its outputs.
# In an installed workspace, the stage's fingerprint in code.yaml replaces the code deps.
stages:
  fetch:
    cmd: python -m tasks.fetch
    deps: ["${data.source}", "${data.unlabelled}", sources/late-files.txt,
      tasks/fetch.py, stillhouse/data/sources, stillhouse/config/base.py, stillhouse/config/data.py,
      stillhouse/utils/atomic.py, stillhouse/utils/filesystem.py, stillhouse/utils/hashing.py,
      stillhouse/utils/paths.py, stillhouse/utils/urls.py]
    params: [data.source, data.unlabelled]
    outs: [data/raw: {persist: true}] # otherwise DVC would delete a user's files without a check

  prepare:
    cmd: python -m tasks.prepare
    deps: [data/raw,
      tasks/prepare.py, stillhouse/data/codec, stillhouse/data/formats, stillhouse/data/preparation,
      stillhouse/data/sources, stillhouse/data/archives.py, stillhouse/data/detect.py,
      stillhouse/data/inspection.py, stillhouse/data/integrity.py, stillhouse/data/load.py,
      stillhouse/data/locate.py, stillhouse/data/preprocessing.py, stillhouse/data/reader.py,
      stillhouse/artifacts, stillhouse/config/base.py, stillhouse/config/data.py,
      stillhouse/utils/atomic.py, stillhouse/utils/filesystem.py, stillhouse/utils/hashing.py,
      stillhouse/utils/paths.py, stillhouse/utils/resources.py, stillhouse/utils/urls.py]
    params: [data]
    # DVC deletes an output before its stage runs, so a directory output would take a user's files
    # with it, and `persist: true` would turn off the run cache. .dvcignore has the same list.
    outs: [data/prepared/pixels, data/prepared/pixels.json, data/prepared/ids.json,
      data/prepared/files.json, data/prepared/labels.npy, data/prepared/source_labels.npy,
      data/prepared/roles.npy, data/prepared/digests.npy, data/prepared/copies.npy,
      data/prepared/sketches.npy, data/prepared/groups.npy, data/prepared/about.json]

  convert:
    foreach: ${convert}
    do:
      cmd: python -m tasks.convert ${key}
      deps: [data/prepared,
        tasks/convert.py, stillhouse/data/codec, stillhouse/data/formats, stillhouse/data/save.py,
        stillhouse/data/subset.py, stillhouse/artifacts, stillhouse/config/base.py,
        stillhouse/config/data.py, stillhouse/utils/atomic.py, stillhouse/utils/hashing.py,
        stillhouse/utils/paths.py, stillhouse/utils/urls.py]
      params: ["convert.${key}"]
      outs: ["${item.to}": {persist: true}]

  teacher:
    cmd: python -m tasks.teacher
    deps: [data/prepared, custom/teacher,
      tasks/teacher.py, tasks/runtime/caches.py, tasks/runtime/device.py, stillhouse/training,
      stillhouse/models, stillhouse/artifacts, stillhouse/config/base.py,
      stillhouse/config/recall_floors.py, stillhouse/config/training.py, stillhouse/utils/atomic.py,
      stillhouse/utils/hashing.py, stillhouse/utils/paths.py, stillhouse/utils/resources.py,
      stillhouse/utils/urls.py]
    params: [teacher]
    outs: [models/teacher.safetensors, reports/scores/teacher.safetensors]

  soft_labels:
    cmd: python -m tasks.soft_labels
    deps: [data/prepared, models/teacher.safetensors, custom/teacher,
      tasks/soft_labels.py, tasks/runtime/caches.py, tasks/runtime/device.py, stillhouse/training,
      stillhouse/models, stillhouse/artifacts, stillhouse/config/base.py,
      stillhouse/config/training.py, stillhouse/utils/atomic.py, stillhouse/utils/hashing.py,
      stillhouse/utils/paths.py, stillhouse/utils/resources.py, stillhouse/utils/urls.py]
    params: [soft_labels.views, soft_labels.augment, soft_labels.features, soft_labels.seed]
    outs: [data/soft_labels.safetensors]

  soft_npz:
    foreach: ${soft_labels.temperatures}
    do:
      cmd: python -m tasks.soft_npz ${item}
      deps: [data/prepared, data/soft_labels.safetensors,
        tasks/soft_npz.py, stillhouse/data/codec, stillhouse/data/formats, stillhouse/data/save.py,
        stillhouse/artifacts, stillhouse/config/base.py, stillhouse/config/data.py,
        stillhouse/utils/atomic.py, stillhouse/utils/hashing.py, stillhouse/utils/paths.py,
        stillhouse/utils/urls.py]
      params: [data.name]
      outs: ["data/${data.name}_soft_${item}.npz"]

  student:
    foreach: ${students}
    do:
      cmd: python -m tasks.student ${key}
      deps: [data/prepared, data/soft_labels.safetensors, custom/students,
        tasks/student.py, tasks/runtime/caches.py, tasks/runtime/device.py, stillhouse/training,
        stillhouse/models, stillhouse/artifacts, stillhouse/config/base.py,
        stillhouse/config/recall_floors.py, stillhouse/config/training.py,
        stillhouse/utils/atomic.py, stillhouse/utils/hashing.py, stillhouse/utils/paths.py,
        stillhouse/utils/resources.py, stillhouse/utils/urls.py]
      params: ["students.${key}"]
      outs:
        - models/${key}.safetensors
        - models/${key}-control.safetensors
        - reports/scores/${key}.safetensors

  export_teacher:
    cmd: python -m tasks.export teacher
    deps: [data/prepared, models/teacher.safetensors, reports/scores/teacher.safetensors, custom/teacher,
      tasks/export.py, stillhouse/export, stillhouse/models, stillhouse/artifacts,
      stillhouse/config/base.py, stillhouse/config/recall_floors.py, stillhouse/config/schema.py,
      stillhouse/config/training.py, stillhouse/utils/atomic.py, stillhouse/utils/hashing.py,
      stillhouse/utils/paths.py, stillhouse/utils/urls.py]
    params: [report.min_recall]
    outs:
      - models/teacher.onnx
      - reports/scores/teacher.export.json
      - reports/scores/teacher.export.safetensors

  export:
    foreach: ${students}
    do:
      cmd: python -m tasks.export ${key}
      deps: [data/prepared, "models/${key}.safetensors", "models/${key}-control.safetensors",
        "reports/scores/${key}.safetensors", custom/students,
        tasks/export.py, stillhouse/export, stillhouse/models, stillhouse/artifacts,
        stillhouse/config/base.py, stillhouse/config/recall_floors.py, stillhouse/config/schema.py,
        stillhouse/config/training.py, stillhouse/utils/atomic.py, stillhouse/utils/hashing.py,
        stillhouse/utils/paths.py, stillhouse/utils/urls.py]
      params: [report.min_recall]
      outs:
        - models/${key}.onnx
        - models/${key}-int8.onnx
        - models/${key}-control.onnx
        - models/${key}-control-int8.onnx
        - reports/scores/${key}.export.json
        - reports/scores/${key}.export.safetensors

  report:
    cmd: python -m tasks.report
    deps: [data/prepared, data/soft_labels.safetensors, reports/scores,
      tasks/report.py, stillhouse/export/decision_shift.py, stillhouse/export/records.py,
      stillhouse/report, stillhouse/evaluation, stillhouse/data/codec/strings.py,
      stillhouse/data/codec/thumbnails.py, stillhouse/data/loaders/visualization.py,
      stillhouse/artifacts, stillhouse/config/data.py, stillhouse/config/recall_floors.py,
      stillhouse/config/schema.py, stillhouse/config/training.py, stillhouse/utils/atomic.py,
      stillhouse/utils/hashing.py, stillhouse/utils/paths.py]
    params: [data, students, report]
    outs: [reports/results.csv, reports/images.csv, reports/report.html,
      reports/pictures/size.png, reports/pictures/curves.png, reports/pictures/mistakes.png]
    metrics: [reports/metrics.json]
    plots: [reports/plots/size.csv, reports/plots/curves]

plots:
  - reports/plots/size.csv: {template: scatter, x: parameters, y: test_errors}
  - reports/plots/curves: {x: progress, y: validation_error}
