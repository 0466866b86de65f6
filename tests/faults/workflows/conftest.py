from tests.integration.workflows.conftest import bench

__all__ = ["bench"]
