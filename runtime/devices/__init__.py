"""The devices that run kernels: hip, cuda and the simulator."""
