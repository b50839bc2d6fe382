"""What a CUDA device adds: transfers, resident rows and the doorbell."""
