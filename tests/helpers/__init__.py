"""What the tests share: real servers and sandboxes, mock hosts and models, and an operator's commands."""
