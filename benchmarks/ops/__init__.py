"""The elementwise ops and the softmax family, with their gradients."""
