"""Snake at twice the sample rate, between an upsampling and a downsampling filter, as in BigVGAN."""
