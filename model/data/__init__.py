"""The stories and questions of a task: loading, batching and duplicate detection."""
