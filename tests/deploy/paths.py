from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
DEPLOY = ROOT / "deploy"
PROGRAMS = ROOT / "build/kubernetes/bin"
MODEL = ROOT / "build/deploy/model"
RUNS = ROOT / "build/deploy/runs"
