"""What people see: figures, the HTML report and the explorer."""
