"""The task types, by the name that model files store."""

from evoslide.tasks.classification import Classification
from evoslide.tasks.task import Task

TASKS: dict[str, type[Task]] = {task.kind: task for task in (Classification,)}
