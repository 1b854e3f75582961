"""The files in deploy/, on Kubernetes' own control plane. `make test-deploy` runs these."""
