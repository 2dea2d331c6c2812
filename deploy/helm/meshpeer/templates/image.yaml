# Keeps meshpeer's image on the GPU nodes. It is gigabytes, and a buyer's challenge cannot wait for a pull.
{{- $own := dig "kubernetes" dict .Values.settings }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-image
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: meshpeer-image
      app.kubernetes.io/instance: {{ .Release.Name }}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 0
      nodeSelector: {{ dig "node_selector" dict $own | toJson }}
      tolerations:
        {{- range dig "tolerate" (list "nvidia.com/gpu" "amd.com/gpu") $own }}
        - {key: {{ quote . }}, operator: Exists}
        {{- end }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: nvidia.com/gpu.product, operator: Exists}]
              - matchExpressions: [{key: amd.com/gpu.product-name, operator: Exists}]
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: image
          image: {{ .Values.image | quote }}
          command: [python, -c, "import signal; signal.pause()"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
