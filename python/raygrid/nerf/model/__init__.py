"""What describes a scene: its space, its radiance field and its meshes."""
