{{- $name := .Release.Name }}
{{- $image := required "Set `image`." .Values.image }}
{{- $own := dict "runtime" "kubernetes" "kubernetes" (dict "image" $image "namespace" .Values.jobsNamespace) }}
{{- $settings := mergeOverwrite (deepCopy .Values.settings) $own | toToml }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
data:
  settings.toml: {{ $settings | quote }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
spec:
  type: {{ .Values.service.type }}
  {{- if ne .Values.service.type "ClusterIP" }}
  externalTrafficPolicy: Local  # or every peer would seem to be one, and on a private network
  {{- end }}
  selector:
    app.kubernetes.io/name: meshpeer
    app.kubernetes.io/instance: {{ $name }}
  ports:
    - {name: libp2p, port: 4801}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: meshpeer
      app.kubernetes.io/instance: {{ $name }}
  template:
    metadata:
      labels: *labels
      annotations:
        checksum/settings: {{ sha256sum $settings }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 240  # for buyers to collect, and for a last claim
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        fsGroup: 65534
        fsGroupChangePolicy: OnRootMismatch  # or each start would open the keys to the group
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: init
          args: {{ concat (list "init" "--force" "--no-mdns" "--with" "/config/settings.toml") (required "Set `init`." (.Values.init | default nil)) | toJson }}
          <<: &container
            image: {{ $image | quote }}
            command: [meshpeer]
            env:
              - {name: MESHPEER_HOME, value: /data/meshpeer}
            resources: {{ toJson .Values.resources }}
            securityContext:
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: data, mountPath: /data}
              - {name: config, mountPath: /config}
              - {name: tmp, mountPath: /tmp}
      containers:
        - <<: *container
          name: meshpeer
          args: [run]
          ports:
            - {name: libp2p, containerPort: 4801}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        storageClassName: {{ toJson .Values.storage.className }}
        resources:
          requests:
            storage: {{ .Values.storage.size }}
