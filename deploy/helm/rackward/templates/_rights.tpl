{{- define "rackward.kubeflowJobs" -}}
[pytorchjobs, tfjobs, mpijobs, xgboostjobs, paddlejobs, jaxjobs]
{{- end }}

{{- define "rackward.readRules" -}}
- {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
- {apiGroups: [batch], resources: [jobs], verbs: [list, watch]}
- {apiGroups: [apps], resources: [statefulsets], verbs: [list, watch]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
- apiGroups: [resource.k8s.io]
  resources: [resourceslices, deviceclasses, resourceclaimtemplates, resourceclaims]
  verbs: [list, watch]
- {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list, watch]}
- {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [list, watch]}
- {apiGroups: [kubeflow.org], resources: {{ include "rackward.kubeflowJobs" . }}, verbs: [list, watch]}
- {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [list, watch]}
- {apiGroups: [ray.io], resources: [rayclusters, rayjobs, rayservices], verbs: [list, watch]}
- {apiGroups: [kueue.x-k8s.io], resources: [workloads, admissionchecks, resourceflavors, clusterqueues], verbs: [list, watch]}
{{- end }}

{{/* For the one admission policy that Rackward writes. It takes the verbs. */}}
{{- define "rackward.guardRule" -}}
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
  resourceNames: [rackward-guard]
  verbs: [{{ . }}]
{{- end }}

{{/* An account with a ClusterRole and a Role. It takes `root`, `suffix`, `everywhere` and `atHome`. */}}
{{- define "rackward.account" -}}
{{- $name := printf "%s%s" (include "rackward.name" .root) .suffix }}
{{- $global := printf "%s%s" (include "rackward.globalName" .root) .suffix }}
{{- $namespace := .root.Release.Namespace | quote }}
{{- $labels := include "rackward.labels" .root | nindent 4 -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  labels: {{- $labels }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $global }}
  labels: {{- $labels }}
rules: {{- .everywhere | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $global }}
  labels: {{- $labels }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $global }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  labels: {{- $labels }}
rules: {{- .atHome | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  labels: {{- $labels }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $namespace }}}
{{- end }}
