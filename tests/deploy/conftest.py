from chaos import sandbox

# They need namespaces and programs of their own, which `make test-deploy` provides.
collect_ignore_glob = [] if sandbox.inside() else ["test_*.py"]
