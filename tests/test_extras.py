"""A missing optional package names the command that installs all that the feature needs."""

import subprocess
import sys

PROGRAM = """
import sys
for name in ("yaml", "cv2", "av", "ultralytics", "transformers", "mmengine", "mmdet", "mmcv"):
    sys.modules[name] = None
for statement in sys.argv[1:]:
    try:
        exec(statement)
    except ModuleNotFoundError as error:
        print(error)
"""
INSTALLS = {
    "from unitfast import UCRT": "'.[ucrt]'",
    "import unitfast.video": "'.[video]'",
    "import unitfast.datasets": "'.[data]'",
    "import unitfast.bgyolo": "'.[yolo]'",
    "import unitfast.integrations.ultralytics": "'.[yolo]'",
    "import unitfast.integrations.transformers": "'.[transformers]'",
    "import unitfast.integrations.mmdet": "-r examples/mmdet/requirements.txt",
}


def test_each_feature_names_its_install_command():
    lines = subprocess.check_output([sys.executable, "-c", PROGRAM, *INSTALLS], text=True).splitlines()
    for line, what in zip(lines, INSTALLS.values(), strict=True):
        assert line.endswith(f" is not installed: run pip install {what} in unitfast's folder")
