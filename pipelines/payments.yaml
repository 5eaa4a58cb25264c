# python -m apache_beam.yaml.main --yaml_pipeline_file=pipelines/payments.yaml
pipeline:
  transforms:
    - type: Create
      config:
        elements:
          - {payment_id: p1, created_at: "2024-05-01T12:00:00Z", cents: 500}
          - {payment_id: p2, created_at: "2024-05-01T12:00:05Z", cents: 250}
          - {payment_id: p1, created_at: "2024-05-01T12:00:00Z", cents: 500}
          - {payment_id: p2, created_at: "2024-05-01T12:00:05Z", cents: 250}
          - {payment_id: "", created_at: "2024-05-01T12:00:09Z", cents: 100}

    - type: DeduplicateEvents
      name: Once
      input: Create
      config:
        key: payment_id
        event_time: created_at
        allowed_lateness: 10m
        error_handling:
          output: rejected

    - type: WriteToJson
      name: WriteUnique
      input: Once.unique
      config:
        path: out/unique.json

    - type: MapToFields
      name: Reasons
      input: Once.rejected
      config:
        language: python
        fields:
          reason: reason
          cents: element.cents

    - type: WriteToJson
      name: WriteRejected
      input: Reasons
      config:
        path: out/rejected.json

providers:
  - type: python
    config: {}
    transforms:
      DeduplicateEvents: dedup_transforms.yaml.DeduplicateEvents
