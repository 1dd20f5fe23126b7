"""Keeps a whole trainer, or its optimizer's state, in host memory."""
