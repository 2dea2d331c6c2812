apiVersion: 1
providers:
  - {name: meshpeer, folder: meshpeer, type: file, options: {path: /etc/meshpeer-dashboards}}
