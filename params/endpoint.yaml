about: Probes of a server that someone else started. Name it with --url.

model:
  from_variables: false

engine:
  kind: external

needle:
  lengths: [2K, 8K]
  depths: [0, 0.5, 1]

audit:
  enabled: true

load:
  streams: [1, 4]
