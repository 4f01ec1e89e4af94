{{- $urls := list }}
{{- range $index, $endpoint := .Values.notify.endpoints }}
{{- $secret := required "notify.endpoints names keys of a Secret: set notify.secret too." $.Values.notify.secret }}
{{- $from := dict "secretKeyRef" (dict "name" $secret "key" $endpoint.key) }}
{{- $urls = append $urls (dict "name" (printf "NOTIFY_URL_%d" $index) "valueFrom" $from) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "rackward.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "rackward.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "rackward.selector" . | nindent 6 }}
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        {{- include "rackward.labels" . | nindent 8 }}
        app.kubernetes.io/component: controller
      annotations:
        checksum/config: {{ include "rackward.config" . | sha256sum | quote }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      serviceAccountName: {{ include "rackward.name" . }}
      {{- include "rackward.pod" . | nindent 6 }}
      {{- include "rackward.volumes" (dict "root" . "nats" true) | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "rackward.selector" . | nindent 14 }}
              app.kubernetes.io/component: controller
      containers:
        - {{ include "rackward.container" (dict "root" . "name" "rackward" "nats" true "env" $urls "args" (list "run" "--listen" ":8080")) | indent 10 | trim }}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 60
          # Patient, since the answer comes from the loop that also decides.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
