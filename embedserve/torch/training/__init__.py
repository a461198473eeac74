"""What a job does with gradients: from autograd, through its optimizer, to the tables."""
