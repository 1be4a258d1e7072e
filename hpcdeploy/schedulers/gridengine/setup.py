from hpcdeploy.schedulers.interface import Setup

SETUP = Setup()
