from corral_worker.cli import main

main(prog_name="corral worker")
