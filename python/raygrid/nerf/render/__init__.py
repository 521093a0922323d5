"""Pictures and videos of a scene, and meshes staged in it."""
