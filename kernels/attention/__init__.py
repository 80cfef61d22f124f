"""What an attention backend takes and gives."""
