from dtf.cli.main import main

main(prog_name="dtf")
