from corral.app.cli import main

main(prog_name="corral")
