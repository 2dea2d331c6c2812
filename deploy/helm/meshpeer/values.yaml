image: ""  # built from deploy/Dockerfile

# What follows `meshpeer init`: the network or an invitation, --price, --payout and so on.
init: []

# More of meshpeer.toml. For example {kubernetes: {node_selector: {pool: spare}}, announce: [...]}
settings: {}

jobsNamespace: meshpeer-jobs  # the chart makes it, and nothing else should run there

storage:  # keys, the ledger, and a copy of each lease's files
  size: 500Gi
  className: null

service:
  type: LoadBalancer

resources:
  requests: {cpu: "1", memory: 1Gi}
