{{- if include "rackward.hasConsole" . }}
{{- $console := .Values.console }}
{{- $name := printf "%s-console" (include "rackward.name" .) }}
{{- if and $console.natsSecret (not .Values.nats.secret) }}
{{- fail "console.natsSecret is for a server of your own, and has the keys of nats.secret: set nats.secret and nats.keys too." }}
{{- end }}
{{- $values := deepCopy .Values }}
{{- with $console.natsSecret }}{{ $_ := set $values.nats "secret" . }}{{ end }}
{{- $root := dict "Values" $values "Release" .Release "Chart" .Chart }}
{{- $inNamespace := printf "%s.%s" $name .Release.Namespace }}
{{- $args := list "console" "--listen" ":8080" }}
{{- range concat (list $name $inNamespace (printf "%s.svc" $inNamespace) (printf "%s.svc.cluster.local" $inNamespace)) ($console.hosts | default list) }}
{{- $args = append $args (printf "--allow-host=%s" .) }}
{{- end }}
{{- $token := dict "name" "RACKWARD_CONSOLE_TOKEN" "valueFrom" (dict "secretKeyRef" (dict "name" ($console.tokenSecret | default $name) "key" "token")) }}
{{- if not $console.tokenSecret }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "rackward.labels" . | nindent 4 }}
data:
  token: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "token" (randAlphaNum 40 | b64enc) | quote }}
---
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "rackward.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "rackward.selector" . | nindent 4 }}
    app.kubernetes.io/component: console
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "rackward.labels" . | nindent 4 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "rackward.selector" . | nindent 6 }}
      app.kubernetes.io/component: console
  template:
    metadata:
      labels:
        {{- include "rackward.labels" . | nindent 8 }}
        app.kubernetes.io/component: console
      annotations:
        checksum/config: {{ include "rackward.config" . | sha256sum | quote }}
    spec:
      automountServiceAccountToken: false
      {{- include "rackward.pod" . | nindent 6 }}
      {{- include "rackward.volumes" (dict "root" $root "nats" true) | nindent 6 }}
      containers:
        - {{ include "rackward.container" (dict "root" $root "name" "console" "nats" true "viewer" true "env" (list $token) "args" $args "resources" $console.resources) | indent 10 | trim }}
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 60
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
{{- end }}
