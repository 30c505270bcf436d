image:
  # Required: where you pushed the image of packaging/Containerfile.
  repository: ""
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# A Secret with the entries `key` and `http-token`. Without one, the chart generates both and keeps
# them across upgrades. Give one where `helm template` renders the chart, as Argo CD does.
existingSecret: ""

# What `notify NAME` does, such as pager: "alertmanager:http://alertmanager.monitoring:9093".
hooks: {}

controller:
  # More options for `tem serve`.
  extraArgs: []
  storage:
    size: 10Gi
    className: ""
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  nodeSelector: {}
  tolerations: []

monitor:
  # The node's uplinks and its pods' interfaces: veth* for most CNIs, cali* for Calico and lxc* for
  # Cilium. `any` follows all of them.
  interfaces: [any]
  # More options for `tpm run`.
  extraArgs: []
  # No CPU limit: a throttled monitor drops packets.
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]
  priorityClassName: ""
