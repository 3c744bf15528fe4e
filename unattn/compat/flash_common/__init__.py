"""What the stand-ins for FlashAttention 2 and 3 share."""
