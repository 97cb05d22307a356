"""Every public function and Tensor operation, at three sizes and in four float types."""
