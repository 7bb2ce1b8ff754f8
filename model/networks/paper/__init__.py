"""The RWMN and the DMN family, as their papers define them."""
