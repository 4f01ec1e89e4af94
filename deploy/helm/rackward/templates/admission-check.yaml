{{- $name := include "rackward.globalName" . }}
{{- $when := "" }}
{{- if .Values.admissionCheck.enabled }}
{{- $when = "pre-delete" }}
apiVersion: kueue.x-k8s.io/v1beta2
kind: AdmissionCheck
metadata:
  name: {{ quote .Values.admissionCheck.name }}
  labels: {{- include "rackward.labels" . | nindent 4 }}
  {{- if and .Values.gateInjection.enabled (include "rackward.enforces" .) }}
  annotations: {rackward.dev/gate: injected}  # so a template with the label alone gets its nodes first too
  {{- end }}
spec:
  controllerName: rackward.dev/placement
{{- else if .Release.IsUpgrade }}
{{- range (lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" $name).rules }}
{{- if has "admissionchecks/status" .resources }}{{ $when = "pre-upgrade" }}{{ end }}
{{- end }}
{{- end }}

{{- /*
Kueue would wait for ever for a check that nobody answers, so before Rackward stops answering, a hook takes
the check out of the ClusterQueues. The right to change those exists only while that hook runs.
*/}}
{{- if $when }}
{{- $own := printf "%s-leave-queues" (include "rackward.name" .) }}
{{- $global := printf "%s-leave-queues" $name }}
{{- $namespace := quote .Release.Namespace }}
{{- $hook := dict "helm.sh/hook" $when "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed" }}
{{- $first := merge (dict "helm.sh/hook-weight" "1") $hook | toJson }}
{{- $labels := include "rackward.labels" . }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $own }}
  namespace: {{ $namespace }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ $first }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $global }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ $first }}
rules:
  - {apiGroups: [kueue.x-k8s.io], resources: [admissionchecks], verbs: [list]}
  - {apiGroups: [kueue.x-k8s.io], resources: [clusterqueues], verbs: [list, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $global }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ $first }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $global }}}
subjects:
  - {kind: ServiceAccount, name: {{ $own }}, namespace: {{ $namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $own }}
  namespace: {{ $namespace }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "2" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded") $hook | toJson }}
spec:
  backoffLimit: 2
  template:
    metadata:
      labels:
        {{- $labels | nindent 8 }}
        app.kubernetes.io/component: hook
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $own }}
      {{- include "rackward.pod" . | nindent 6 }}
      {{- include "rackward.volumes" (dict "root" . "nats" false) | nindent 6 }}
      containers:
        - {{ include "rackward.container" (dict "root" . "name" "leave-queues" "nats" false "args" (list "watchdog" "--leave-queues")) | indent 10 | trim }}
{{- end }}
