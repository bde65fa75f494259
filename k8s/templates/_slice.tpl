{{/* The slices that exist, as in moe_cluster/planning/chips.py, with GKE's name for each chip. */}}
{{- define "moe.chips" -}}
{{- $flat := list "1x1" "2x2" "2x4" "4x4" "4x8" "8x8" "8x16" "16x16" -}}
v5e: {accelerator: tpu-v5-lite-podslice, topologies: {{ toJson $flat }}}
v5p: {accelerator: tpu-v5p-slice, topologies: {{ include "moe.cubes" 16 }}}
v6e: {accelerator: tpu-v6e-slice, topologies: {{ toJson $flat }}}
v7x: {accelerator: tpu7x, topologies: {{ include "moe.cubes" 24 }}}
{{- end }}

{{/* Three-dimensional topologies whose middle side is at most this long. */}}
{{- define "moe.cubes" -}}
{{- $middle := . }}
{{- $found := list "2x2x1" "2x2x2" "2x2x4" "2x4x4" }}
{{- range $x := untilStep 4 17 4 }}
  {{- range $y := untilStep $x (add1 $middle | int) 4 }}
    {{- range $z := untilStep $y 25 4 }}
      {{- $found = append $found (printf "%dx%dx%d" $x $y $z) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $found }}
{{- end }}

{{/* What follows from `tpu` and `chipsPerHost`. Takes the values. */}}
{{- define "moe.slice" -}}
{{- $parts := splitList ":" .tpu }}
{{- $chip := get (include "moe.chips" . | fromYaml) (first $parts) }}
{{- if or (not $chip) (ne (len $parts) 2) }}
  {{- fail (printf "tpu is CHIP:TOPOLOGY, as in v6e:4x4, for one of v5e, v5p, v6e, v7x (or set cpuHosts); got %q" .tpu) }}
{{- end }}
{{- $topology := last $parts }}
{{- if not (has $topology $chip.topologies) }}
  {{- fail (printf "%s has no topology %q; its smallest are %s" (first $parts) $topology (slice $chip.topologies 0 8 | join ", ")) }}
{{- end }}
{{- $sides := splitList "x" $topology }}
{{- $chips := 1 }}
{{- range $sides }}{{ $chips = mul $chips (atoi .) }}{{ end }}
{{- $usual := ternary $chips 4 (and (eq (len $sides) 2) (le $chips 8)) }}
{{- $perHost := int .chipsPerHost | default $usual }}
{{- if not (or (eq $perHost $usual) (and (eq $topology "2x4") (eq $perHost 4))) }}
  {{- fail (printf "%s has no hosts of %d chips; leave out chipsPerHost" .tpu $perHost) }}
{{- end -}}
hosts: {{ div $chips $perHost }}
chipsPerHost: {{ $perHost }}
nodeSelector:
  cloud.google.com/gke-tpu-accelerator: {{ $chip.accelerator }}
  cloud.google.com/gke-tpu-topology: {{ quote $topology }}
  {{- if eq $topology "2x4" }}
  cloud.google.com/gke-accelerator-count: {{ quote $perHost }}
  {{- end }}
{{- end }}
