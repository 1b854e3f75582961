# They run real SGLang, and only when they are named: see `make test-sglang`.
collect_ignore = ["live"]
